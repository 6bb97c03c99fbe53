"""Turns Hydra's errors into messages that name the fix."""

import re
from collections.abc import Callable, Sequence

from hydra.errors import MissingConfigException

from runner import extras
from runner.config import builtin
from runner.config.overrides import key_of
from runner.config.sections import GLOBAL_GROUPS, no_package_line, unknown_key
from runner.errors import UserError, nearest

# Each of Hydra's messages, and ours, which takes the groups that the pattern has matched.
_REWORDED = {
    r"(?:Ambiguous value for argument|Sweep parameters) '\+*(.*?)=(.*)'": (
        "{0}={1} gives several values. Add -m (--multirun) to run each, write [a,b] for one list, or quote a text."
    ),
    r"Multiple values for (\S+)\. .*'override \S+ (.*)'": (
        "{0} has an option already. Write {0}={1} with no +, or in a file's defaults `override /{0}: {1}`."
    ),
    r"force-add of config groups is not supported: '\++(.*)'": "Write {0} with no +.",
    r"Config group override must be a string or a list": (
        "A group takes the name of an option, not null or a number. `--help` lists the options."
    ),
    r"Could not delete from config\. '(.*)' does not exist": "~{0} deletes nothing: it is unknown, or null.",
    r"(?:In '(.*)': \w+ raised while composing config:\n|override \+*(\S+) )Cannot merge \w+ with \w+": (
        "{0}{1}: a mapping is given where the setting is a list, or a list where it is a mapping."
    ),
    r"In '(.*)': ConfigKeyError.*\n.*\n\s*full_key: (.*)": "{0}.yaml sets {1}, which is no setting of Hydra's.",
    r"Error merging override \+*(\S+) (.*)": "{0} is not valid: {1}.",
    r"Sweeping over Hydra's configuration is not supported : '(.*)'": "{0}: Hydra's own settings take one value each.",
    r"LexerNoViableAltException: ([^=\n]*)": "Cannot read the key {0!r}. A key has only letters, digits, _ and dots.",
    r"maximum recursion depth": "The defaults lists of your config files include each other in a circle.",
}


def explain(error: Exception, overrides: Sequence[str], options_of: Callable[[str], list[str]]) -> UserError:
    cause = f" {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
    text = f"{str(error).partition('Config search path')[0].strip()}{cause}".strip()
    if isinstance(error, MissingConfigException) and "/" in (file := error.missing_cfg_file or ""):
        return _missing_file(file, options_of)
    if match := re.search(r"Could not override '([^']+)'", text):
        return _missing_key(match.group(1), overrides)
    for pattern, message in _REWORDED.items():
        if match := re.search(pattern, text):
            return UserError(message.format(*match.groups("")))
    return UserError(text)


def _missing_file(file: str, options_of: Callable[[str], list[str]]) -> UserError:
    if file.startswith("hydra/launcher/submitit"):
        extras.ensure("hydra_plugins.hydra_submitit_launcher", "submitit", file)
    group, _, name = file.rpartition("/")
    outer, _, inner = group.partition("/")
    if outer in GLOBAL_GROUPS and inner:
        return UserError(f"Your {outer} file chooses an option with `override /{inner}: {name}`.")
    options = options_of(group)
    return UserError(f"There is no {group}={name}.{nearest(name, options)} Choose from: {', '.join(options)}.")


def _missing_key(key: str, overrides: Sequence[str]) -> UserError:
    if (package := key.partition("@")[2].partition(".")[0]) in GLOBAL_GROUPS:
        return no_package_line(package)
    if key in builtin.GROUPS:
        return UserError(f"{key} takes the name of an option. Set its keys one by one, as {key}.KEY=VALUE.")
    if key.startswith("hydra.launcher."):
        return UserError(f"This launcher has no {key}. Choose one that has, such as hydra/launcher=joblib.")
    group = key.partition(".")[0]
    chosen = [line.partition("=")[2] for line in overrides if key_of(line) == group]
    if chosen and group in builtin.GROUPS and chosen[-1] not in builtin.options(group):
        return UserError(
            f"{group}={chosen[-1]} has no key {key}. If its _target_ takes that argument, write +{key}=..."
        )
    return unknown_key(key)
