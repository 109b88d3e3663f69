"""The benchmark datasets: their domains, tasks and expected directory layout."""

from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from fewshift.options.inputs import Role
from fewshift.utils.errors import InputError, format_list, suggest_spelling

_SPLIT_LISTS_URL = "https://github.com/VisionLearningGroup/SSDA_MME"


class DomainPair(NamedTuple):
    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.source}→{self.target}"


def _parse_pairs(text: str) -> tuple[DomainPair, ...]:
    return tuple(DomainPair(*pair.split(":")) for pair in text.split())


@dataclass(frozen=True)
class Benchmark:
    name: str
    directories: dict[str, str]  # domain name -> directory relative to the root
    tasks: tuple[DomainPair, ...]
    download_hint: str = ""  # download instructions, appended to error messages
    lists_subdirectory: str = ""  # of the published split lists; if empty, splits are random
    # A value of `directories` -> the other accepted names of that directory, in priority order.
    alternative_names: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def find_directory_aliases(self, root: Path) -> dict[str, str]:
        """Map each directory that has `alternative_names` to its name under `root`."""
        return {
            directory: next(
                (name for name in (directory, *names) if (root / name).is_dir()), directory
            )
            for directory, names in self.alternative_names.items()
        }

    def parse_task(self, text: str) -> DomainPair:
        """Parse `text`, in the form SOURCE:TARGET. Domain names are case-insensitive."""
        names = text.replace("→", ":").split(":")
        domains_by_casefold = {name.casefold(): name for name in self.directories}
        if len(names) != 2:
            raise InputError(f"--tasks should have the form SOURCE:TARGET; got {text!r}.")
        for name in names:
            if name.strip().casefold() not in domains_by_casefold:
                raise InputError(
                    f"{self.name} has no domain {name!r}; it has {', '.join(self.directories)}."
                )
        pair = DomainPair(*(domains_by_casefold[name.strip().casefold()] for name in names))
        if pair.source == pair.target:
            raise InputError(f"--tasks: {text!r} needs two different domains.")
        return pair

    def get_list_paths(
        self, lists_directory: Path, task: DomainPair, shots: int
    ) -> dict[Role, Path]:
        """Return the path of the split list for each role."""
        subdirectory = lists_directory / self.lists_subdirectory
        directory = subdirectory if subdirectory.is_dir() else lists_directory
        return {
            "source": directory / f"labeled_source_images_{task.source}.txt",
            "labeled": directory / f"labeled_target_images_{task.target}_{shots}.txt",
            "unlabeled": directory / f"unlabeled_target_images_{task.target}_{shots}.txt",
            "validation": directory / f"validation_target_images_{task.target}_3.txt",
        }

    def validate_layout(
        self, root: Path, lists_directory: Path | None, tasks: list[DomainPair], shots: list[int]
    ) -> None:
        """Raise InputError if a domain directory or a required split list is missing."""
        directories = dict.fromkeys(self.directories[domain] for task in tasks for domain in task)
        aliases = self.find_directory_aliases(root)
        if missing := [d for d in directories if not (root / aliases.get(d, d)).is_dir()]:
            raise InputError(
                f"--root {root} has no directory {format_list(missing)}. {self.download_hint}"
            )
        if not self.lists_subdirectory:
            if lists_directory:
                raise InputError(
                    f"--lists {lists_directory}: {self.name} has no published split lists."
                )
            return
        lists_hint = f"They are in data/txt/{self.lists_subdirectory} of {_SPLIT_LISTS_URL}."
        if lists_directory is None:
            raise InputError(
                f"{self.name} needs --lists, the directory of its split lists. {lists_hint}"
            )
        files = {
            file
            for task in tasks
            for shot_count in shots
            for file in self.get_list_paths(lists_directory, task, shot_count).values()
        }
        if missing := sorted(file.name for file in files if not file.is_file()):
            raise InputError(
                f"--lists {lists_directory} has no {format_list(missing)}. {lists_hint}"
            )


def _define_published_dataset(
    name: str,
    domains: list[str],
    tasks: str,
    lists_subdirectory: str,
    download_hint: str,
    alternative_names: dict[str, tuple[str, ...]] | None = None,
) -> Benchmark:
    pairs = _parse_pairs(tasks) or tuple(DomainPair(*pair) for pair in permutations(domains, 2))
    directories = {domain: domain for domain in domains}
    return Benchmark(
        name, directories, pairs, download_hint, lists_subdirectory, alternative_names or {}
    )


SITES = ["waste", "corn", "hands", "signs", "produce", "ultrasound", "cracks", "solar"]
SITES += ["kannada", "tomato", "radar", "materials", "parking", "skin", "retina"]
_SITE_DOMAINS = ("source", "target")
_BUILT_IN_DATASETS = (
    _define_published_dataset(
        "office-home",
        ["Art", "Clipart", "Product", "Real"],
        tasks="",
        lists_subdirectory="office_home",
        download_hint="Office-Home is at https://www.hemanthdv.org/officeHomeDataset.html. "
        "The directory Real may also be named 'Real World', 'Real_World' or 'RealWorld'.",
        alternative_names={"Real": ("Real World", "Real_World", "RealWorld")},
    ),
    _define_published_dataset(
        "domainnet",
        ["real", "clipart", "painting", "sketch"],
        tasks="real:clipart real:painting painting:clipart clipart:sketch sketch:painting "
        "real:sketch painting:real",
        lists_subdirectory="multi",
        download_hint="DomainNet is at https://ai.bu.edu/M3SDA/. "
        "Unpack each domain's archive there.",
    ),
    _define_published_dataset(
        "office31",
        ["amazon", "dslr", "webcam"],
        tasks="webcam:amazon dslr:amazon",
        lists_subdirectory="office",
        download_hint="Office-31 is at https://faculty.cc.gatech.edu/~judy/domainadapt/. "
        "Its images go in DOMAIN/images/CLASS.",
    ),
    Benchmark(
        "suite",
        {name: f"office31/{name}/images" for name in ("amazon", "dslr", "webcam")}
        | {name: f"pacs/{name}" for name in ("photo", "cartoon", "sketch")}
        | {
            f"{site}-{domain}": f"sites/{site}/{domain}"
            for site in SITES
            for domain in _SITE_DOMAINS
        },
        _parse_pairs(
            "webcam:amazon dslr:amazon amazon:webcam photo:cartoon photo:sketch sketch:cartoon"
        ),
        download_hint="The suite's root must contain the directories office31, pacs and sites.",
    ),
)
DATASETS = {dataset.name: dataset for dataset in _BUILT_IN_DATASETS}


def find_dataset(name: str, root: Path | None) -> tuple[Benchmark, Path]:
    """Return the dataset and its root directory.

    `name` is a key of `DATASETS`, which requires `root`, or a directory of DOMAIN/CLASS/IMAGE.
    """
    if root and name.lower() in DATASETS:
        return DATASETS[name.lower()], root
    if name.lower() in DATASETS:
        raise InputError(
            f"{name} needs --root, its image directory. {DATASETS[name.lower()].download_hint}"
        )
    if not (directory := Path(name).expanduser()).is_dir():
        raise InputError(
            f"{name} is neither a directory of domains nor one of {', '.join(DATASETS)}."
            + suggest_spelling(name, DATASETS)
        )
    directories = {
        domain.name: domain.name
        + ("/images" if _list_subdirectories(domain) == [domain / "images"] else "")
        for domain in _list_subdirectories(directory)
    }
    if len(directories) < 2:
        raise InputError(
            f"{name} should contain at least 2 domain directories; found {len(directories)}."
        )
    tasks = tuple(DomainPair(*pair) for pair in permutations(directories, 2))
    # The trailing slash distinguishes a directory from a built-in dataset of the same name.
    return Benchmark(f"{directory.resolve().name}/", directories, tasks), directory


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(
        path for path in directory.iterdir() if path.is_dir() and path.name[0] not in "._"
    )
