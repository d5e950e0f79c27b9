"""The prompts of engines and their parts, and how users read and replace them."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TypeAlias

from treadle.models.prompts.templates import BasePromptTemplate, PromptTemplate, as_template
from treadle.support.errors import InputError, did_you_mean
from treadle.support.unwrapped import Part

Template: TypeAlias = BasePromptTemplate | str

TEXT_QA = PromptTemplate(
    "Passages:\n{context_str}\n\n"
    "Answer the question from the passages alone. If they don't hold the answer, say so.\n"
    "Question: {query_str}"
)
REFINE = PromptTemplate(
    "More passages:\n{context_msg}\n\n"
    "Question: {query_str}\n"
    "Answer so far: {existing_answer}\n\n"
    "Improve the answer with what the passages add. If they add nothing, repeat it. "
    "Write only the answer."
)
SUMMARY = PromptTemplate(
    "Passages:\n{context_str}\n\n"
    "Reply to the request briefly, drawing on all the passages and on nothing else.\n"
    "Request: {query_str}"
)
SELECT = PromptTemplate(
    "Sources:\n{context_list}\n\nRequest: {query_str}\n\nWhich source suits the request best?"
)
SELECT_SEVERAL = PromptTemplate(
    "Sources:\n{context_list}\n\nRequest: {query_str}\n\n"
    "Which sources does the request need? Choose no more than it does."
)
RATE = PromptTemplate(
    "Passages:\n{context_str}\n\nQuestion: {query_str}\n\n"
    "Rate how much each passage helps to answer the question, from 0 (not at all) to 10 (it holds "
    "the answer). Give one rating for each passage, in their order."
)
CITE = PromptTemplate(
    "Numbered sources:\n{context_str}\n\n"
    "Answer the question from the sources alone. After each statement, give the number of its "
    "source in square brackets, as in [2]. If they don't hold the answer, say so.\n"
    "Question: {query_str}"
)
CITE_MORE = PromptTemplate(
    "More numbered sources:\n{context_msg}\n\n"
    "Question: {query_str}\n"
    "Answer so far: {existing_answer}\n\n"
    "Improve the answer with what these sources add, with the number of each in square brackets. "
    "If they add nothing, repeat it. Write only the answer."
)
REWORD = PromptTemplate(
    "Write {num_queries} different search queries that would find what this one is after. Put each "
    "on a line of its own, and write nothing else.\nQuery: {query}"
)
DIVIDE = PromptTemplate(
    "Tools:\n{context_list}\n\nQuestion: {query_str}\n\n"
    "Divide the question into the fewest simple questions that one tool can answer each, and name "
    "that tool. Each must be clear by itself."
)
CONDENSE = PromptTemplate(
    "Conversation:\n{chat_history}\n\n"
    "Next question: {question}\n\n"
    "Rewrite the next question so that it is clear without the conversation: replace words such "
    'as "it" and "they" with what they stand for. Don\'t answer it. Write only the question.'
)

_BLANKS = {"prompt": ("context_list",), "condense_prompt": ("chat_history",)}


def blank_of(name: str, template: BasePromptTemplate) -> str:
    """The variable that takes the text which is sized to fit."""
    allowed = _BLANKS.get(name, ("context_str", "context_msg"))
    found = [variable for variable in allowed if variable in template.template_vars]
    if len(found) != 1:
        raise InputError(
            f"{name} needs the variable {{{allowed[0]}}}, under that one name. "
            f"It has: {', '.join(template.template_vars) or 'none'}."
        )
    return found[0]


class Prompted(Part):
    """An object with prompt templates. Those of its parts are named `part:template`."""

    _templates: Mapping[str, BasePromptTemplate] = MappingProxyType({})
    _parts: Mapping[str, "Prompted"] = MappingProxyType({})

    def get_prompts(self) -> dict[str, BasePromptTemplate]:
        """The templates in use, by the keys that `update_prompts` takes."""
        return dict(self._templates) | {
            f"{name}:{key}": template
            for name, part in self._parts.items()
            for key, template in part.get_prompts().items()
        }

    def update_prompts(self, prompts_dict: Mapping[str, Template]) -> None:
        """Replace templates, as in `{"response_synthesizer:text_qa_template": template}`."""
        known = self.get_prompts()
        for key, template in prompts_dict.items():
            if key not in known:
                raise InputError(
                    f"There is no prompt {key!r}.{did_you_mean(key, known)} "
                    f"The prompts in use: {', '.join(known) or 'none'}."
                )
            blank_of(key.rpartition(":")[2], as_template(template))
        for key, template in prompts_dict.items():
            part, _, rest = key.partition(":")
            if rest:
                self._parts[part].update_prompts({rest: template})
            else:
                self._templates = {**self._templates, key: as_template(template)}


def checked(name: str, given: Template | None, default: BasePromptTemplate) -> BasePromptTemplate:
    """The template to use for the argument `name`."""
    template = default if given is None else as_template(given)
    blank_of(name, template)
    return template


def filled(owner: Prompted, name: str, **values: object) -> tuple[BasePromptTemplate, str]:
    """One of `owner`'s templates with only its blank left to fill, and the blank's name."""
    template = owner._templates[name]
    blank = blank_of(name, template)
    literal = {each: f"{{{each}}}" for each in template.template_vars if each != blank}
    return template.partial_format(**literal | template.kwargs | values), blank
