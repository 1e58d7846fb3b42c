"""Find the parts of a launch command that are not known to be free of secrets."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from gemmlab.params.allowlist import (
    TRIVIAL_VALUE,
    has_only_plain_words,
    is_credential_name,
    is_path,
    is_path_list,
    is_safe_variable,
)

#: Replaces such a part in stored data.
MASK = "<hidden>"
#: Replaces such a part in memory. The 12-digit form is a hash, which older stored runs contain.
REFERENCE = re.compile(r"gemmlab-secret-([0-9a-f]{16}|[0-9a-f]{12})")

type Span = tuple[int, int]

_SUBSTITUTION = r"\$\([^()]*+\)"
_WORD = (
    rf"(?!#)(?:{MASK}|'[^']*+'|\"(?:{_SUBSTITUTION}|\\.|\$(?!\()|[^\"\\$`])*+\"|{_SUBSTITUTION}"
    r"|\\[^\n]|\$(?![('])|[^\s;&|<>()'\"\\$`])++(?![()'\"$`])"
)
_TOKEN = re.compile(
    rf"(?P<space>[^\S\n]+|\\\n)|(?P<redirection>[\d&]?(?!{MASK})(?:>>?|<(?![<(]))&?)"
    rf"|(?P<separator>[;&|\n]+)|(?P<word>{_WORD})",
    re.DOTALL,
)
_EXPANSION = re.compile(r"\$([A-Z_][A-Z0-9_]*|\{[A-Za-z_]\w*\}|[@*])")
_OPTION = re.compile(r"-[A-Za-z]|--([a-z]{1,16}(-[a-z]{1,16})*)?")
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_SUBCOMMAND = re.compile(r"[a-z]|auth|exec|login|run")
_PROGRAM = re.compile(r"([a-z][a-z_-]{0,15}|[a-z]{1,4}[\d.]{1,4}(-[a-z]{1,8})?)(\.sh|\.py)?")
#: The name of a module, an environment, an image or a host, or a list of them.
_NAME = re.compile(r"(?!.*:[^/]*@(?!sha256:))[\w.+~@%,:*${}/^-]+")
#: A download URL may hold a token in its path, and any URL in its user name.
_UNSAFE_URL = re.compile(r"(?<!^docker)(?<!^oras)(?<!^library)://|://[^/]*@(?!sha256:)")
#: No name has this many consecutive letters and digits, except in an image digest.
_LONG_WORD = re.compile(r"(?<![^\W_])(?<!sha256:)[^\W_]{20,}")
_REQUIREMENT = re.compile(r"[\w.-]+(\[[a-z,-]+\])?[=<>~]=[\d.*]+((a|b|rc)\d+)?")
#: The options whose value is a list of `key=name` settings.
_SETTING_OPTIONS = ("-X", "--gpus", "--ulimit", "--mount", "--security-opt")
_RELATIVE_PATH = re.compile(r"[\w.+-]+(/[\w.+-]+)+")
_NUMBER = re.compile(r"\d{1,4}([,.:-]\d{1,4}){0,64}[smhdKMG]?|0x[0-9a-fA-F]{1,16}")


class _Launcher(NamedTuple):
    """The grammar of a known program. Each field is a regular expression for one word."""

    #: The words that are part of its syntax.
    keywords: str = ""
    #: The options whose value is a name or a path.
    value_options: str = ""
    #: The number of positional names that precede the command that it starts.
    name_count: float = 0


_UNLIMITED_COUNT = float("inf")
_LAUNCHERS = {
    r"module|ml|cd|unset|workon|which|ulimit|sleep|activate": _Launcher(
        name_count=_UNLIMITED_COUNT
    ),
    r"source|\.|cat|(ba|z|da)?sh": _Launcher("-l?c|-l|--login|intel64", name_count=1),
    r"export|env|exec|eval|command|time|nohup|nice|timeout|stdbuf|taskset|numactl|prlimit|chrt"
    r"|setarch|sudo|strace|valgrind|qemu-\w+|pwd": _Launcher(
        r"-[oe][L0]|x86_64|all",
        r"-u|--unset|-cpu|--(cpunodebind|membind|interleave|physcpubind)",
    ),
    r"conda|mamba|micromamba|uv|poetry|pipenv|pixi|pdm|hatch|pyenv|spack": _Launcher(
        r"run|exec|env|shell(\.bash)?|hook|deactivate",
        r"-[nprse]|--(name|prefix|root-prefix|shell|python|project|directory|with|environment|cwd"
        r"|extra|group|manifest-path|with-requirements)",
    ),
    r"apptainer|singularity|docker|podman|enroot|ch-run": _Launcher(
        r"run|exec|start|compose|-[itdTCq]{1,3}|--(rm|init|privileged|interactive|tty|read-only|nv"
        r"|nvccli|rocm|cleanenv|contain(all)?|compat|fakeroot|userns|no-home|writable(-tmpfs)?)",
        r"-[evwBupmH]|--(user|env|env-file|volume|bind|workdir|pwd|gpus|device|name|net(work)?|ipc"
        r"|runtime|platform|entrypoint|shm-size|cpus|cpuset-(cpus|mems)|memory|cap-add|group-add"
        r"|ulimit|mount|security-opt|overlay|home|pid|pull|tmpfs)",
        1,
    ),
    r"srun|salloc|mpirun|mpiexec": _Launcher(
        r"-[Nnc]\d{1,4}",
        r"-[pAwCtGJq]|-np|--(partition|account|nodelist|gres|gpus(-per-(node|task))?|time|qos|jobid"
        r"|mem(-per-[cg]pu)?|(cpu|mem|gpu)-bind|hint|constraint|job-name|reservation|mpi|export"
        r"|distribution|exclude|bind-to|map-by|container-(image|mounts))",
    ),
    r"ssh": _Launcher("-[TqAx]", "-[ilpFJ]", 1),
    _PYTHON.pattern: _Launcher("-[bBEIOPqsSu]+", "-[XWm]"),
}
#: After this, every argument of an environment manager is a name.
_ACTIVATION = re.compile(r"load|(.*/)?activate")


def _find_launcher(word: str) -> _Launcher | None:
    program = word.rpartition("/")[2]
    return next(
        (launcher for pattern, launcher in _LAUNCHERS.items() if re.fullmatch(pattern, program)),
        None,
    )


def _is_name(word: str) -> bool:
    """Return whether `word` is a safe path, or a module, environment, image or host name."""
    if _UNSAFE_URL.search(word) or not has_only_plain_words(" ".join(_LONG_WORD.findall(word))):
        return is_path_list(word)
    # Slurm's containers are written `registry#image`.
    return bool(_NAME.fullmatch(word.replace("#", "/", 1))) or is_path(word)


def _is_setting(option: str, word: str) -> bool:
    """Return whether `word`, which contains `=`, is a known form of the value of `option`."""
    if option == "--with":
        return bool(_REQUIREMENT.fullmatch(word))
    settings = [setting.partition("=") for setting in word.strip('"').split(",")]
    return option in _SETTING_OPTIONS and all(
        _is_name(key) and not is_credential_name(key) and (not value or _is_name(value))
        for key, _, value in settings
    )


def _is_safe_argument(word: str) -> bool:
    """Return whether `word` may be stored as an argument of any program."""
    directory, _, program = word.rpartition("/")
    is_python = _PYTHON.fullmatch(program) and (not directory or is_path(word))
    return bool(is_python or TRIVIAL_VALUE.fullmatch(word) or _SUBCOMMAND.fullmatch(word))


def _unquote(raw: str) -> str:
    """Return `raw` as the shell unquotes it, with a safe command substitution as a variable.

    Unsafe or unparsable text becomes `()`, which the allow list rejects.
    """

    def replace_substitution(match: re.Match[str]) -> str:
        return "()" if any(find_unlisted_spans(match[0][2:-1])) else "${OUTPUT}"

    text = re.sub(_SUBSTITUTION, replace_substitution, raw)
    if re.search(r"'[^']*\$[^']*'|\\\$", raw):  # The shell takes this `$` literally.
        return "()"
    try:
        return "".join(shlex.split(text))
    except ValueError:
        return "()"


class _SimpleCommand:
    """Classifies the words of one command, from left to right."""

    def __init__(self) -> None:
        #: None before the program, and after one that is unknown.
        self._launcher: _Launcher | None = None
        self._is_unknown = False
        self._name_count: float = 0
        #: The previous word, if it is an option that may take a value.
        self._option = ""

    def find_spans(self, raw: str) -> list[Span]:
        """Consume the next word, `raw`, and return its spans that must not be stored."""
        word, option, self._option = _unquote(raw), self._option, ""
        if _EXPANSION.fullmatch(word):
            self._is_unknown |= self._launcher is None
            self._name_count = max(0, self._name_count - (0 if option else 1))
            return []
        if is_credential_name(option) and not re.search("^--no-|-(file|stdin)$", option):
            return [(0, len(raw))]
        if option.endswith("c") and self._launcher == _find_launcher("sh") and raw[0] == "'":
            self._is_unknown, self._launcher = True, None
            if raw.count("'") == 2 and raw[-1] == "'":
                return [(start + 1, end + 1) for start, end in find_unlisted_spans(raw[1:-1])]
        if "=" in word and self._takes_value(option) and _is_setting(option, word):
            return []
        if assignment := re.fullmatch(r"(--[a-z-]{1,32}|[A-Za-z_]\w*)=(.*)", word, re.DOTALL):
            name, value = assignment.groups()
            if self._is_safe_assignment(name, value):
                return []
            # Padding makes a Base64 secret look like an assignment.
            has_name = raw.startswith(f"{name}=") and value.strip("=") and not self._is_unknown
            return [(len(name) + 1 if has_name else 0, len(raw))]
        return [] if self._accept_word(word, raw, option) else [(0, len(raw))]

    def _takes_value(self, option: str) -> bool:
        return bool(
            option and self._launcher and re.fullmatch(self._launcher.value_options, option)
        )

    def _is_safe_assignment(self, name: str, value: str) -> bool:
        if self._is_unknown or not value.strip("="):
            return not self._is_unknown and not value and name.isupper()
        if _EXPANSION.fullmatch(value):
            return True
        if not name.startswith("--"):
            return is_safe_variable(name, value)
        if name in ("--env", "--export") and "=" in value:
            return is_safe_variable(*value.split("=", 1))
        if is_credential_name(name):
            return False
        return bool(re.fullmatch(r"[\d,.:-]+[KMG]?", value)) or (
            self._takes_value(name) and (_is_name(value) or _is_setting(name, value))
        )

    def _accept_word(self, word: str, raw: str, option: str) -> bool:
        """Update the parser state with `word`, and return whether it may be stored."""
        launcher = self._launcher
        if self._takes_value(option) and not _OPTION.fullmatch(word):
            return _is_name(word.removesuffix("=all"))
        if launcher and launcher.keywords and re.fullmatch(launcher.keywords, word):
            self._option = word if word in ("-c", "-lc") else ""
            return True
        if _OPTION.fullmatch(word) or self._takes_value(word):
            self._option = word
            return True
        if self._is_unknown:
            return _is_safe_argument(word)
        if raw == MASK or REFERENCE.fullmatch(raw):
            self._name_count = max(0, self._name_count - 1)
            return False
        if launcher and _ACTIVATION.fullmatch(word) and _is_name(word):
            self._name_count = _UNLIMITED_COUNT
            return True
        if launcher and _NUMBER.fullmatch(word):
            return True
        is_container_command = launcher == _find_launcher("docker") and word in ("login", "secret")
        if self._name_count and not is_container_command:
            # After an unlisted option, this may be that option's value.
            if not option or self._name_count == _UNLIMITED_COUNT or word.endswith(".sif"):
                self._name_count -= 1
                return _is_name(word)
            self._name_count = 0
        return self._accept_program(word, is_first=launcher is None)

    def _accept_program(self, word: str, is_first: bool) -> bool:
        """Record `word` as the current program, and return whether it may be stored."""
        launcher = _find_launcher(word)
        is_program_path = is_path(word) or (
            bool(_RELATIVE_PATH.fullmatch(word)) and bool(is_first or launcher)
        )
        is_known = launcher is not None and "/" not in word
        is_named = is_known or (is_first and bool(_PROGRAM.fullmatch(word)))
        is_safe = is_program_path or is_named or _is_safe_argument(word)
        self._launcher = launcher if is_safe else None
        self._is_unknown = self._launcher is None
        self._name_count = self._launcher.name_count if self._launcher else 0
        return is_safe


def find_unlisted_spans(command: str) -> Iterator[Span]:
    """Yield the start and end of each part of `command` that must not be stored, in order.

    Unsupported syntax, such as a here-document, yields one span up to the end of `command`.
    """
    # An install may be the path of a Python interpreter, with unquoted spaces.
    if is_path(command) and _PYTHON.fullmatch(command.rpartition("/")[2]):
        return
    simple_command, index, is_redirected = _SimpleCommand(), 0, False
    while index < len(command):
        token = _TOKEN.match(command, index)
        if token is None:
            yield index, len(command)
            return
        if token["separator"]:
            simple_command = _SimpleCommand()
        elif token["word"] and is_redirected:
            if not _is_name(_unquote(token[0])):
                yield token.span()
        elif token["word"]:
            yield from (
                (index + start, index + end) for start, end in simple_command.find_spans(token[0])
            )
        is_redirected = bool(token["redirection"] or (is_redirected and token["space"]))
        index = token.end()
