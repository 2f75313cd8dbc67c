"""How Claude Code matches a shell line against Bash rules, as measured in test_history.py."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from nestguard.policy import shell
from nestguard.policy.permissions import is_harmless

MAX_COMMAND_CHARS = 10_000
_MAX_RULE_WORDS = 30

# Claude Code runs these by itself after an allowed command.
_FILTERS = {"head", "sort", "tail", "wc"}
_KEYWORDS = {"!", "elif", "else", "fi", "if", "nice", "nohup", "then", "time"}
# Their first argument says what they do.
_TAKE_A_VERB = {
    *("aws", "brew", "bun", "bundle", "cargo", "deno", "docker", "gcloud", "gh", "git", "go"),
    *("kubectl", "launchctl", "make", "nestguard", "npm", "npx", "pip", "pip3", "pnpm", "poetry"),
    *("ssh", "systemctl", "terraform", "uv", "uvx", "yarn"),
}
_INTERPRETER = r"(ba|da|z)?sh|node|osascript|perl|php|python[\d.]*|ruby"
# The rest of their words is a command.
_WRAPPERS = {
    *("arch", "caffeinate", "command", "env", "exec", "gtimeout", "nice", "setsid", "stdbuf"),
    *("sudo", "time", "timeout", "watch", "xargs"),
}
_VERBS_WITH_A_VERB = {"compose", "exec", "run"}
_OPTIONS_WITH_A_VALUE = {"-C", "-I", "-P", "-R", "-n", "--prefix", "--project", "--with"}
# Claude Code checks the paths that these name, whatever their rules.
_WRITE_FILES = {"cp", "mkdir", "mv", "rm", "rmdir", "tee", "touch"}
_READ_AFTER_A_PATTERN = {"awk", "grep", "jq", "rg", "sed"}
_READ_FILES = {
    *("base64", "cat", "cd", "column", "cut", "diff", "file", "find", "head", "hexdump", "ls"),
    *("md5sum", "nl", "od", "paste", "sha1sum", "sha256sum", "sort", "stat", "strings", "tail"),
    *("uniq", "wc", *_READ_AFTER_A_PATTERN),
}
_ASSIGNMENT = r"[A-Za-z_]\w*=.*"
_SECRET_NAME = r"(?i)auth|cred|key|pass|pw|secret|token"
# A word that can stand in a rule. A long mix of letters and digits may be a secret.
_PLAIN_WORD = r"""(?!.*(?=[^\W_]*\d)[^\W_]{20})(?!.*:.*@)(["']?)[\w ./@:+~{}$\[-]+\1"""


class NeedsAllOfBash(Exception):
    """Its text says what the line has that no narrower rule allows."""


def parts_of(command: str) -> list[shell.Command]:
    """The simple commands that must each match a rule."""
    if len(command) > MAX_COMMAND_CHARS:
        raise NeedsAllOfBash(f"over {MAX_COMMAND_CHARS:,} characters")
    source = re.sub(r"""(?s)"\$\(cat <<'(\w+)'\n.*?\n\1\n\s*\)\"""", "text", command)
    if re.search(r"""(?s)<<\s*['"]\w+['"](?:[^\n]*>|.*\{[^}]*['"])""", source):
        raise NeedsAllOfBash("a here-document that Claude Code does not check")
    for old, new in (("\\\n", " "), ("&>", ">"), ("<<<", " ")):
        source = source.replace(old, new)
    line = shell.Line(source)
    if line.unclear_from is not None:
        line = shell.Line(shell.without_text(source))
    for part in line.commands:
        if part.words and part.words[0].text in ("case", "for", "until", "while"):
            raise NeedsAllOfBash("a loop")
        if part.ended_by == "&":
            raise NeedsAllOfBash("a background command")
    if line.unclear_from is not None:
        raise NeedsAllOfBash("shell syntax that Claude Code does not check")
    parts = [part._replace(words=_without_keywords(part.words)) for part in line.commands]
    for part in parts:
        _check_words(part.words)
    return parts


def _without_keywords(words: list[shell.Word]) -> list[shell.Word]:
    while words:
        if words[0].text == "timeout" and words[1:] and words[1].text[:1].isdigit():
            words = words[2:]
        elif words[0].text in _KEYWORDS and not (words[1:] and words[1].text.startswith("-")):
            words = words[1:]
        else:
            break
    return words


def _check_words(words: Sequence[shell.Word]) -> None:
    name = words[0].text if words else ""
    if name in (".", "eval", "source") or (len(words) == 1 and re.fullmatch(_ASSIGNMENT, name)):
        raise NeedsAllOfBash("a variable or a sourced file")
    for word in words:
        if set(word.expansions) - {"$HOME"} and not _is_inside_text(word, name):
            raise NeedsAllOfBash("a variable or a $(...)")
        unquoted = re.sub(r"""'[^']*'|"(\\.|[^"\\])*\"""", "", word.source)
        if re.search(r"\{[^}]|^\{$|\\\s", unquoted) or re.search(r"\n\s*#", word.text):
            raise NeedsAllOfBash("shell syntax that Claude Code does not check")
        if name in _WRITE_FILES and re.search(r"[*?\[]", unquoted):
            raise NeedsAllOfBash(f"{name} with a wildcard")
        is_copy_option = name in ("cp", "mv") and word.text.startswith("-")
        if is_copy_option or (name == "find" and re.fullmatch(r"-(delete|exec\w*)", word.text)):
            raise NeedsAllOfBash(f"{name} with an option that Claude Code always asks about")


def _is_inside_text(word: shell.Word, program: str) -> bool:
    """As in `"Report of $(date)"`, which can be neither an option nor a checked path."""
    is_known = all(each.startswith(("$(", "$?")) for each in word.expansions)
    is_text = re.fullmatch(r'(?s)"[^-$"].*"', word.source) is not None
    return is_known and is_text and program not in _WRITE_FILES | _READ_FILES


def is_companion(part: shell.Command) -> bool:
    """Whether it needs no rule. Not if it may name a file, which a Read rule can hide."""
    if any(word.expansions for word in part.words):
        return False
    name, *words = [word.text for word in part.words]
    operands = [word for word in words if not (word.startswith("-") or shell.is_number(word))]
    if name == "grep":
        return len(operands) < 2 and not any(re.match(r"-\w*[rRef]", word) for word in words)
    return name in ("[", "cd", "echo", "test", "true") or (name in _FILTERS and not operands)


def rule_for(part: shell.Command) -> str:
    """A rule for its program and subcommand, with none of the arguments."""
    words = [word.source for word in part.words]
    start = _start(words[:_MAX_RULE_WORDS])
    if not start:
        raise NeedsAllOfBash("a program whose name cannot stand in a rule")
    # After another wildcard, ` *` no longer matches a command without arguments.
    # A program such as `python3` alone needs no wildcard either.
    is_whole = len(start) == len(words) and runs_anything([*start, "*"])
    return f"Bash({' '.join(start if is_whole else [*start, '*'])})"


def _start(words: Sequence[str]) -> list[str]:
    """The words that say what a command does."""
    if not words:
        return []
    first, *rest = words
    if re.fullmatch(_ASSIGNMENT, first, re.S):
        name, _, value = first.partition("=")
        is_setting = re.fullmatch(r"\d|[A-Za-z./_-]{1,16}", value)
        shown = first if is_setting and not re.search(_SECRET_NAME, name) else f"{name}=*"
        return [shown, *_start(rest)]
    if "$" in first or not re.fullmatch(_PLAIN_WORD, first):
        return []
    program = posixpath.basename(first)
    if program in _WRAPPERS or program in _VERBS_WITH_A_VERB:
        options = _options(rest, "-g", "-u")
        return [first, *options, *_start(rest[len(options) :])]
    if program not in _TAKE_A_VERB and not re.fullmatch(_INTERPRETER, program):
        return [first]
    options = _options(rest)
    rest = rest[len(options) :]
    if not rest or "=" in rest[0] or any(re.fullmatch(r"-|-\w?[cep]", each) for each in options):
        return [first, *options]  # What follows is code, or a setting.
    if rest[0] in _VERBS_WITH_A_VERB and program != "gh":
        return [first, *options, *_start(rest)]
    has_two = program in ("aws", "gh") and re.fullmatch(r"[a-z0-9]+ [a-z-]+", " ".join(rest[:2]))
    verbs = rest[:2] if has_two and rest[0] != "api" else rest[:1]
    is_verb = re.fullmatch(_PLAIN_WORD, rest[0]) and not rest[0].startswith("-")
    return [first, *options, *(verbs if is_verb else ())]


def _options(words: Sequence[str], *with_a_value: str) -> list[str]:
    """Those at the start, as far as they cannot hold a secret."""
    taken: list[str] = []
    for word in words:
        wants_value = taken and taken[-1] in (*_OPTIONS_WITH_A_VALUE, *with_a_value)
        is_value = wants_value and re.fullmatch(_PLAIN_WORD, word)
        is_option = re.fullmatch(r"-|-\w{1,2}|-I\{\}|--[a-z-]+", word)
        if not (is_value or is_option) or re.search(_SECRET_NAME, word):
            break
        taken.append(word)
    return taken


def runs_anything(words: Sequence[str]) -> bool:
    """Whether a rule with these words lets a model choose the program or the code that runs."""
    *fixed, end = words
    if any("*" in word for word in fixed):
        return True
    if end != "*" or not fixed:
        return False
    # After a wrapper's option, a word may be its value and not yet the program.
    if len(fixed) > 2 and fixed[0] in _WRAPPERS and re.fullmatch(r"-[a-z-]+", fixed[-2]):
        return True
    names = [
        posixpath.basename(word)
        for before, word in zip(["", *fixed], fixed, strict=False)
        if not re.match(r"-|\d+[smh]?$", word) and before not in _OPTIONS_WITH_A_VALUE
    ]
    is_open = "".join(names[-1:]) in {*_WRAPPERS, *_TAKE_A_VERB, "awk", "run"}
    return is_open or "ssh" in names or bool(re.fullmatch(_INTERPRETER, "".join(names[-1:])))


def checked_paths(parts: Sequence[shell.Command], folder: str) -> Iterator[tuple[str, str, bool]]:
    """Read or Edit, a path that it checks, and whether that needs a rule in any folder."""
    start = folder
    for part in parts:
        name, *words = [word.text for word in part.words] or [""]
        operands = [word for word in words if not word.startswith("-")]
        writes = name in _WRITE_FILES or (name == "sed" and any(w[:2] == "-i" for w in words))
        if folder != start and (writes or name in ("cd", "git")):
            raise NeedsAllOfBash(f"{name} after a cd")
        if writes or name in _READ_FILES or [name, *words[:1]] == ["git", "diff"]:
            files = operands[1:] if name in _READ_AFTER_A_PATTERN else operands
            for word in files or (["."] if name in ("ls", "rg") else []):
                if (path := _resolved(word, folder)) == "/":
                    raise NeedsAllOfBash("the path /")
                if path != "/dev/null":
                    yield "Edit" if writes else "Read", path, folder != start
        for operator, target in part.redirections:
            if is_harmless(operator, target) or target.text == "/dev/null":
                continue
            if folder != start or target.expansions or target.text.startswith(("~", "/dev/")):
                raise NeedsAllOfBash("a redirection to a path that Claude Code cannot check")
            yield "Read" if operator == "<" else "Edit", _resolved(target.text, folder), True
        if name == "cd":
            folder = _resolved(operands[0] if operands else "~", folder)


def _resolved(word: str, folder: str) -> str:
    path = posixpath.expanduser(re.sub(r"^\$HOME\b", "~", word.replace("\0", "")))
    return posixpath.normpath(posixpath.join(folder, path))


def exact_rule(command: str) -> str | None:
    """Claude Code also allows a line that a rule spells out, unless it checks a path in it.

    None too if the line has an argument that could be a secret.
    """
    if not command.strip() or not re.fullmatch(r"""(?:[\w ./$?:;|='"+-]|&&){1,120}""", command):
        return None
    for part in shell.Line(command).commands:
        words = [word.source for word in part.words if word.source not in ("do", "done")]
        name = words[0] if words else ""
        start = _start(words)
        if start != words[: len(start)]:
            return None
        arguments = words[len(start) :]
        if name in ("cd", "sed", *_WRITE_FILES) or any(
            re.match(r"\W?(/|\.\.)", w) for w in arguments
        ):
            return None
        pattern = (
            _PLAIN_WORD if name in (".", "find", "for", "source") else r'"?\$[\w?]+"?|-\w|--[a-z-]+'
        )
        if not all(re.fullmatch(pattern, word) for word in arguments):
            return None
    return f"Bash({command.strip()})"


def outline(command: str) -> str:
    """The line without its arguments, which may hold secrets."""
    parts = shell.Line(re.sub(r"(?s)(<<[^\n]*).*", r"\1", command[:500])).commands
    # The commands of a substitution come first, though they are part of an argument.
    words_and_targets = (w for p in parts for w in (*p.words, *(to for _, to in p.redirections)))
    inner = " ".join(each for word in words_and_targets for each in word.expansions)
    shown = []
    for part in [part for part in parts if part.source not in inner][:6]:
        words = [word.source for word in part.words]
        keywords = [word for word in words[:1] if word in ("do", "else", "if", "then")]
        start = [*keywords, *_start(words[len(keywords) :])]
        if len(start) < len(words) or part.redirections:
            start.append("...")
        shown += [*start, part.ended_by.replace("\n", ";")]
    return " ".join(filter(None, shown)).replace(" ;", ";")
