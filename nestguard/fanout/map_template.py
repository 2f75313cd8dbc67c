"""What a map will run: its template, checked against every item before anything is spent."""

import os
from collections.abc import Callable, Iterable, Sequence

from nestguard import supervisor
from nestguard.claude import arguments, composing
from nestguard.config import paths, prompts
from nestguard.config.settings import Settings
from nestguard.fanout import items, template
from nestguard.fanout.items import Item, Source
from nestguard.ledger.database import Ledger
from nestguard.policy.outcomes import UsageError
from nestguard.policy.runs import Kind
from nestguard.policy.units import digest
from nestguard.supervisor import Request

# Gives the items, once it is known what the templates have in braces.
Supply = Callable[[Sequence[str]], Iterable[Source]]


class MapTemplate:
    def __init__(self, request: Request, supply: Supply, notices: list[str]) -> None:
        self._request = request
        self._options = options = request.options.for_member()
        self._line = arguments.parse(request.argv)
        arguments.check(self._line)
        self._prompt = self._read_prompt()
        self._status_file = options.status_file or ""
        wanted = template.columns_in(self._prompt)
        rules = [*self._line.values("--allowedTools"), *(options.allowed_tools or ())]
        others = template.columns_in(self._status_file, *rules)
        others += template.columns_in_commands(*options.verify)
        self.items = items.collect(supply([*wanted, *others]), wanted, others, notices)
        for item in self.items[:1]:
            for name in template.doubled_braces(self._prompt, item.values):
                notices.append(f"{{{{{name}}}}} keeps its outer braces; the column is {{{name}}}")
        self._check_items()

    def _check_items(self) -> None:
        status_files = set()
        for item in self.items:
            request = self.request_for(item)
            composing.blocks(request.parts)  # which refuses a bad path after @
            if path := request.options.status_file:
                path = paths.resolved(request.options.cwd or ".", path)
                supervisor.check_status_file(path)
                status_files.add(path)
        if self._status_file and len(status_files) < len(self.items):
            raise UsageError("items would share a --status-file; put {} or a {column} in its name")

    def _read_prompt(self) -> str:
        request = self._request
        with Ledger() as ledger:
            ancestors = supervisor.ancestors(ledger, request.parent)
            if (prompt := supervisor.given_prompt(request, self._line, ancestors)) is None:
                folder = os.path.abspath(request.options.cwd or ".")
                settings, _ = supervisor.settings_for(ledger, ancestors, request.label, folder)
                prompt = prompts.prompt_of(settings.job(request.label))
        if not prompt.strip():
            raise UsageError('a map needs one prompt, with {} for the item: -p "Edit {}"')
        return prompt

    def with_prompt(self) -> Request:
        """The map's call, which no longer depends on a file or a job for its prompt."""
        prompt = self._prompt if self._line.prompt is None else None
        return self._request._replace(prompt=prompt).with_options(prompt_file=None)

    def wants_schema(self, settings: Settings) -> bool:
        job = settings.job(self._request.label)
        lines = (self._line, arguments.parse(job.claude_args))
        return bool(job.output_schema) or any(line.has("--json-schema") for line in lines)

    def task_of(self, item: Item) -> str:
        """It changes with the item's prompt, so that a resume runs a changed item again."""
        prompt = template.fill_text(self._prompt, item.values) + self._options.data
        return f"{self._request.label[:60]}-{item.name}-{digest(prompt)}"

    def request_for(self, item: Item, parent: str | None = None) -> Request:
        values, tools = item.values, self._options.allowed_tools
        flags = [
            template.fill_rules(word, values) if flag.name == "--allowedTools" else word
            for flag in self._line.flags
            for word in flag.spelled()
        ]
        options = self._options._replace(
            task=self.task_of(item),
            prompt_file=None,
            allowed_tools=tools and tuple(template.fill_rules(each, values) for each in tools),
            verify=tuple(template.fill_command(check, values) for check in self._options.verify),
            status_file=template.fill_path(self._status_file, values) or None,
        )
        parts = template.fill_prompt(self._prompt, values)
        parent = parent or self._request.parent
        label, prompt = self._request.label, composing.joined(parts)
        request = Request(Kind.CLAUDE, label, flags, options, prompt, parent=parent, parts=parts)
        return request._replace(
            item=item.title, caller=self._request.caller, parse_output=self._request.parse_output
        )
