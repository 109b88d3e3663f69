// CSV text, in the dialect of utils/csv_cells.py.

const FORMULA_LOOKAHEAD = String.raw`(?=['" \t\r]*[=+\-@])`; // a ' prefix prevents formula evaluation
const escapeFormula = (cell) => cell.replace(new RegExp(String.raw`(^|[;\t\r\n])${FORMULA_LOOKAHEAD}`, "g"), "$1'");
const unescapeFormula = (cell) => cell.replace(new RegExp(String.raw`(^|[;\t\r\n])'${FORMULA_LOOKAHEAD}`, "g"), "$1");

export function formatCsv(rows) {
  const quoteCell = (cell) => `"${escapeFormula(cell).replaceAll('"', '""')}"`;
  return rows.map((row) => `${row.map(quoteCell).join(",")}\n`).join("");
}

// Returns an object for each row, keyed by the lower-case column names.
export function parseCsv(text) {
  const separator = text.match(/[,;\t]/)?.[0] ?? ",";
  const cellPattern = new RegExp(String.raw`(?:"((?:[^"]|"")*)"|([^${separator}\r\n]*))(${separator}|\r?\n|$)`, "gy");
  const rows = [[]];
  for (const [, quoted, unquoted, delimiter] of text.matchAll(cellPattern)) {
    rows.at(-1).push(unescapeFormula((quoted?.replaceAll('""', '"') ?? unquoted).trim()));
    if (delimiter !== separator) rows.push([]);
  }
  const [columnNames, ...records] = rows;
  return records.map((row) => Object.fromEntries(columnNames.map((name, index) => [name.toLowerCase(), row[index]])));
}
