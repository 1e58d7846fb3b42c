"""Allow list of variables and values that are known to hold no secret. Only these are stored."""

import re

from gemmlab.worker.effective_environment import filter_performance_variables
from gemmlab.worker.environment_variables import is_recorded_variable
from gemmlab.worker.host import SECRET_NAME_PATTERN

#: A path, which may start with a variable that the shell expands.
_PATH = re.compile(r"(?:~\w*|\.\.?|\$\w+|\$\{\w+\}|(?=/))(?:/[\w .+~@%${}/-]*)?")
#: Values that are too short to be a secret, in any variable.
TRIVIAL_VALUE = re.compile(r"(-?\d{1,3}|true|false|yes|no|on|off|none|null|auto|default|)", re.I)
_CREDENTIAL_NAME = re.compile(
    r"(?<![A-Z])(PW|JWT|DSN|SIG|SIGNATURE|LICEN[CS]E|SERIAL|WEBHOOK)(?![A-Z])|(?<![A-Z])PIN$", re.I
)
_LIBRARY_VARIABLE = re.compile(
    r"(CUDA|NVIDIA|NCCL|HIP|ROCR|ROCBLAS|HSA|MIOPEN|TORCH|PYTORCH|ATEN|JAX|KERAS|NUMEXPR|LC)_\w+"
    r"|TF_CPP_\w+|LANG|TZ|PYTHON(HASHSEED|OPTIMIZE|IOENCODING|_GIL|_JIT)"
)
#: The library variables whose documented values are keywords, matched by name suffix.
_KEYWORD_VARIABLE = re.compile(
    r"\w+_(AFFINITY|ALGO|ALLOCATOR|ARCH|BACKEND|BIND|BLOCKTIME|CAPABILIT(Y|IES)|CBWR|CONF(IG)?"
    r"|CORETYPE|DBG|DEBUG|DEVICES|ENV|FEATURES|FLAGS|FORMAT|HINTS|IFNAME|INSTRUCTIONS|ISA|LAYER"
    r"|LEVEL|LIBRARY|LIST(_ADD|_REMOVE)?|[A-Z]+LIST_(ADD|REMOVE)|LOADING|LOGS|METHOD|MODE|OFFLOAD"
    r"|OPTIONS|OPTS|ORDER|PATH|PLACES|PLATFORMS?|PLATFORM_NAME|POLICY|PRECISION|PRELOAD|PROTO"
    r"|SCHEDULE|SPINCOUNT|STRATEGY|SUBSET|SUBSYS|THREADS|TOOL|TUNABLES|TYPE|VERBOSE|VMODULE)"
    r"|FLEXIBLAS|LANG|TZ|LC_[A-Z]+|PYTHON\w+"
)
#: Counts, sizes and durations, which any library variable may hold.
_QUANTITIES = re.compile(r"(?:[,.:; -]{0,2}\d{1,14}+(?:[KMGT]i?B?|[mun]?s)?+)++", re.I)
#: The prefixes that identify the API tokens of well-known services.
TOKEN_PREFIX = r"(?:gh[a-z]_|github_pat_|glpat-|hf_|sk-|nvapi-|xox[a-z]-|AKIA|eyJ)"
_API_TOKEN = re.compile(rf"(?<![^\W_]){TOKEN_PREFIX}[\w-]{{0,64}}?([^\W_]{{16,}})")
_PATH_VARIABLE = re.compile(
    r"(\w+_)?(DIR|HOME|ROOT|FILE|PREFIX|LIBRARY_PATH)|(MODULE|PYTHON|C|MAN)?PATH|TMPDIR|MKLROOT"
    r"|PYTHON(HOME|USERBASE)|VIRTUAL_ENV|LD_PRELOAD"
)
_LIBRARY_FILE = re.compile(r"[\w.+-]+\.(so[.\d]*|dylib)")
_GPU_UUID = re.compile(r"(GPU|MIG)-[0-9a-f-]{8,36}")
_SETTING_CHARACTERS = re.compile(r"([\w\s,.:;=+*/(){}\[\]!|^-]|@(?=\d)|\$(?=[A-Z{]))*+", re.ASCII)
_CREDENTIAL_SETTING = re.compile(r"://|(token|secret|passw\w*|key|auth)[=: ]", re.I)
#: A word, a number, or a technical name with digits, such as `AVX512F` and `float32`.
_PLAIN_WORD = re.compile(
    r"[A-Z]{1,20}|[A-Z]{0,6}[a-z]{1,20}(?:[A-Z][a-z]{2,12}){0,4}[A-Z]{0,4}|\d{1,20}|0x[\dA-Fa-f]{1,16}"
    r"|(?i:(?:[a-z]{0,3}|ssse|b?float|uint|complex|python|armv|power|znver|cuda|conv|neoverse[nv]"
    r"|cortex[ax]|core)\d{1,4}(?:[a-z]{1,4}\d?)?|thunderx\dt\d+)"
)


def is_credential_name(name: str) -> bool:
    """Return whether `name` denotes a credential, which overrides the rules that allow a value."""
    return bool(SECRET_NAME_PATTERN.search(name) or _CREDENTIAL_NAME.search(name))


def has_only_plain_words(text: str) -> bool:
    """Return whether every alphanumeric run in `text` is a word, a number or a technical name."""
    return all(map(_PLAIN_WORD.fullmatch, re.findall(r"[^\W_]+", text)))


def _contains_api_token(text: str) -> bool:
    """Return whether `text` has a token prefix and a random part, unlike `hf_datasets_2024`."""
    return any(not has_only_plain_words(match[1]) for match in _API_TOKEN.finditer(text))


def is_path(text: str) -> bool:
    """Return whether `text` is a path without an API token.

    Spaces are allowed only in a directory name, so that a command with arguments does not match.
    """
    after_space = text.partition(" ")[2]
    is_directory_name = re.fullmatch(r"(\w[\w.-]* )*\w[\w.-]*/\S*", after_space)
    return bool(
        _PATH.fullmatch(text)
        and not _contains_api_token(text)
        and (" " not in text or (is_directory_name and has_only_plain_words(after_space)))
    )


def is_path_list(value: str) -> bool:
    """Return whether `value` is a list of paths and shared libraries, as in `LD_PRELOAD`."""
    entries = filter(None, re.split(r":| (?=/|lib)", value))
    return "://" not in value and all(
        is_path(entry) or _LIBRARY_FILE.fullmatch(entry) for entry in entries
    )


def _is_library_setting(value: str) -> bool:
    """Return whether `value` is a setting of only keywords, numbers, paths and GPU UUIDs."""
    without_paths = re.sub(r"(?<![^=\s])/[\w.+/-]*", "", _GPU_UUID.sub("", value))
    return bool(
        _SETTING_CHARACTERS.fullmatch(value)
        and not _CREDENTIAL_SETTING.search(value)
        and not _contains_api_token(value)
        and has_only_plain_words(without_paths)
    )


def is_safe_variable(name: str, value: str) -> bool:
    """Return whether `value` may be stored. The result is the same on every machine."""
    if TRIVIAL_VALUE.fullmatch(value):
        return True
    if is_credential_name(name):
        return False
    if (
        is_recorded_variable(name)
        or _LIBRARY_VARIABLE.fullmatch(name)
        or filter_performance_variables([name])
    ):
        if is_path_list(value) or _QUANTITIES.fullmatch(value):
            return True
        return bool(_KEYWORD_VARIABLE.fullmatch(name)) and _is_library_setting(value)
    return bool(_PATH_VARIABLE.fullmatch(name)) and is_path_list(value)
