"""Resources: objects that a step is given, made by a factory or read from a JSON file."""

import asyncio
import inspect
import json
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, get_args, get_type_hints

from pydantic import BaseModel, ValidationError

from treadle.support.errors import InputError, WorkflowValidationError, faults_of
from treadle.workflow.definition.hints import local_names


class Resource:
    """Marks a parameter, as `Annotated[T, Resource(factory)]`, to be given `factory()`.

    The factory may be async, and may take resources itself. It is called once for each workflow
    object or, with `cache=False`, once for each call of the step. Resources are never journalled.
    """

    def __init__(self, factory: Callable[..., Any], cache: bool = True) -> None:
        if not callable(factory):
            raise InputError(
                f"Resource takes a function that makes the object, not a {type(factory).__name__}."
                " Write Resource(lambda: ...)."
            )
        self.factory, self.cache = factory, cache
        self._name: str = getattr(factory, "__qualname__", type(factory).__name__)
        self._function = inspect.unwrap(factory.__init__ if isinstance(factory, type) else factory)  # type: ignore[misc]
        self._names = local_names(self._function)
        self._needs: dict[str, Need] | None = None

    def _read_needs(self, outer: Mapping[str, Any]) -> dict[str, "Need"]:
        """Read late, because a factory's hints may name one that is defined further down.

        `outer` holds the local names of the factory whose hint named this resource, if one did.
        """
        if self._needs is None:
            is_local = "<locals>" in self._name
            self._needs = _needs_of(self._function, {**(outer if is_local else {}), **self._names})
            self._names = {}
        return self._needs


class ResourceConfig:
    """Marks a parameter, as `Annotated[Model, ResourceConfig("app.json")]`, to be read from a file.

    `path_selector` picks a part of the JSON by its dotted path. The file is read once for each
    workflow object or, with `cache=False`, for each call of the step. `label` and `description`
    are notes for your own use.
    """

    def __init__(
        self,
        config_file: str | os.PathLike[str],
        path_selector: str | None = None,
        cache: bool = True,
        label: str | None = None,
        description: str | None = None,
    ) -> None:
        if Path(config_file).suffix.lower() != ".json":
            raise InputError(f"ResourceConfig reads only JSON files, and {config_file} is not one.")
        self.config_file, self.path_selector, self.cache = config_file, path_selector, cache
        self.label, self.description = label, description
        self._name = f"{config_file}.{path_selector}" if path_selector else str(config_file)

    def _load(self, model: Any) -> BaseModel:
        if not (isinstance(model, type) and issubclass(model, BaseModel)):
            raise InputError(f"The type that {self._name} is read into must be a pydantic model.")
        if not Path(self.config_file).is_file():
            raise MissingConfigError(
                f"ResourceConfig finds no file {Path(self.config_file).resolve()}."
            )
        data = json.loads(Path(self.config_file).read_bytes())
        parts = self.path_selector.split(".") if self.path_selector else []
        for depth, part in enumerate(parts, 1):
            data = data.get(part) if isinstance(data, dict) else None
            if not isinstance(data, dict):
                raise InputError(
                    f"{self.config_file} has no JSON object at {'.'.join(parts[:depth])!r}. "
                    "Check path_selector."
                )
        try:
            return model.model_validate(data)
        except ValidationError as error:  # its own text quotes the file, which may hold keys
            problem = f"{self._name} doesn't fit {model.__name__}. {faults_of(error)}."
            raise InputError(problem) from None


class Need:
    """One parameter's resource. `names` holds the local names that its factory's hints may use."""

    def __init__(self, source: Resource | ResourceConfig, hint: Any, names: Mapping[str, Any]):
        self.source, self.hint, self._names = source, hint, names
        self.key = source.factory if isinstance(source, Resource) else (source._name, hint)

    @property
    def needs(self) -> dict[str, "Need"]:
        needs = self.source._read_needs(self._names) if isinstance(self.source, Resource) else {}
        self._names = {}
        return needs

    def walk(self, chain: tuple["Need", ...] = ()) -> Iterator[tuple["Need", ...]]:
        """The chain of needs that leads to this one, and to each that it depends on."""
        is_circular = any(link.key == self.key for link in chain)
        chain = (*chain, self)
        if is_circular:
            raise CircularResourceError(
                f"These resources need each other in a circle: {describe(chain)}. "
                "Remove one of these factories' parameters."
            )
        yield chain
        for need in self.needs.values():
            yield from need.walk(chain)


class MissingConfigError(WorkflowValidationError, FileNotFoundError):
    pass


class CircularResourceError(WorkflowValidationError, ValueError):
    pass


def describe(chain: tuple[Need, ...]) -> str:
    return " -> ".join(link.source._name for link in chain)


def need_in(hint: Any, names: Mapping[str, Any] | None = None) -> Need | None:
    for mark in getattr(hint, "__metadata__", ()):
        if isinstance(mark, Resource | ResourceConfig):
            return Need(mark, get_args(hint)[0], names or {})
    return None


def _needs_of(function: Callable[..., Any], names: Mapping[str, Any]) -> dict[str, Need]:
    if not inspect.isfunction(getattr(function, "__func__", function)):
        return {}
    needs = {}
    for name, parameter in inspect.signature(function).parameters.items():
        holder = type("Hint", (), {"__annotations__": {name: parameter.annotation}})
        try:
            hint = get_type_hints(holder, function.__globals__, dict(names), include_extras=True)
        except NameError as error:
            is_required = parameter.default is parameter.empty and parameter.kind not in (
                parameter.VAR_POSITIONAL,
                parameter.VAR_KEYWORD,
            )
            if is_required or "Resource" in str(parameter.annotation):
                raise WorkflowValidationError(
                    f"The hint for {name!r} of the factory {function.__qualname__} can't be read: "
                    f"{error}. Define or import that name before the workflow runs."
                ) from error
        else:
            if need := need_in(hint[name], names):
                needs[name] = need
    return needs


class Resources:
    """One workflow object's resources. Steps that need the same slow one share its build."""

    def __init__(self) -> None:
        self._built: dict[Any, Future[Any]] = {}

    async def provide(self, needs: Mapping[str, Need], fresh: dict[Any, Any]) -> dict[str, Any]:
        """`fresh` holds the uncached resources of this one step call."""
        return {name: await self._get(need, fresh) for name, need in needs.items()}

    async def _get(self, need: Need, fresh: dict[Any, Any]) -> Any:
        if not need.source.cache:
            if need.key not in fresh:
                fresh[need.key] = await self._build(need, fresh)
            return fresh[need.key]
        mine: Future[Any] = Future()
        while (building := self._built.setdefault(need.key, mine)) is not mine:
            built = building.result() if building.done() else await asyncio.wrap_future(building)
            if built is not building:
                return built
        mine.set_running_or_notify_cancel()
        try:
            built = await self._build(need, fresh)
        except BaseException:
            del self._built[need.key]
            mine.set_result(mine)  # tells those waiting to try for themselves
            raise
        mine.set_result(built)
        return built

    async def _build(self, need: Need, fresh: dict[Any, Any]) -> Any:
        if isinstance(need.source, ResourceConfig):
            return need.source._load(need.hint)
        list(need.walk())
        built = need.source.factory(**await self.provide(need.needs, fresh))
        return await built if inspect.iscoroutine(built) else built
