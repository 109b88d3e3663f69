// The dialog that renames, merges and removes classes. A class with an `origin` is defined by an option of fit.

import { askClassName, askQuestion, createButtonRow, openDialog } from "./dialogs.js";
import { NONE, createElement, formatCount } from "./dom.js";
import { requestJson } from "./requests.js";

// `editClass(name, newName)` saves the change. A `newName` of null removes the class.
export async function openClassEditor(classes, editClass) {
  const { renameCommand } = await requestJson("model");
  const names = classes.map(({ name }) => name).filter((name) => name !== NONE);
  const confirm = (question, action) =>
    askQuestion(`${question} Undo takes it back.`, [
      ["Cancel", false],
      [action, true],
    ]);

  async function renameClass({ name, count }) {
    const otherNames = names.filter((other) => other !== name);
    const hint = "Give it another class's name to merge the two.";
    const newName = await askClassName({ title: `Rename “${name}”`, hint, value: name, submitText: "Rename" }, otherNames);
    if (!newName || newName === name) return;
    const isMerge = [...otherNames, NONE].includes(newName);
    const question = `Move ${formatCount(count, "label")} from “${name}” to “${newName}”?`;
    if (!isMerge || (await confirm(question, "Merge"))) editClass(name, newName);
  }

  async function removeClass({ name, count }) {
    const question = `Remove “${name}”? That leaves ${formatCount(count, "image")} without a label.`;
    if (await confirm(question, "Remove")) editClass(name, null);
  }

  function createRow(classInfo) {
    const { name, count, origin } = classInfo;
    const createButton = (text, action) => {
      const onclick = () => {
        close();
        action(classInfo);
      };
      return createElement("button", { onclick, disabled: !count }, text);
    };
    const actions = origin
      ? [createElement("small", {}, `from ${origin}`)]
      : [createButton("Rename or merge", renameClass), createButton("Remove", removeClass)];
    const title = createElement("span", {}, name, " ", createElement("small", {}, formatCount(count, "label")));
    return createElement("li", {}, title, ...actions);
  }

  const [editable, fixed] = [false, true].map((isFixed) =>
    classes.filter(({ name, origin }) => name !== NONE && Boolean(origin) === isFixed),
  );
  const explanation =
    "These are defined by inputs that the app cannot edit. To rename one, or merge it into another, " +
    "stop the app and fit again as below. Your answers are kept, and follow the new name.";
  const fixedSection = [
    createElement("h3", {}, "Classes that only fit can change"),
    createElement("p", { className: "soft" }, explanation),
    createElement("pre", {}, createElement("code", {}, renameCommand ?? "--rename OLD=NEW --overwrite")),
    createElement("ul", {}, ...fixed.map(createRow)),
  ];
  const close = openDialog(
    { id: "class-editor" },
    createElement("h2", { tabIndex: -1, autofocus: true }, "Classes"),
    createElement("ul", {}, ...editable.map(createRow)),
    ...(fixed.length ? fixedSection : []),
    createButtonRow(createElement("button", { onclick: () => close() }, "Close")),
  );
}
