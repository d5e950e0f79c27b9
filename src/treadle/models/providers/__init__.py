"""A provider adapts one source of models. Each is found by name, through an entry point."""

from typing import Any

from treadle.support.errors import InputError, did_you_mean


def from_entry_point(spec: str, group: str, described: str) -> Any:
    """What the entry point `PREFIX` of `group` makes of the `NAME` in `PREFIX:NAME`."""
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    prefix, _, name = spec.partition(":")
    providers = entry_points(group=group)
    if prefix not in providers.names or not name.strip():
        forms = " or ".join(f"{known}:NAME" for known in sorted(providers.names))
        hint = "" if prefix in providers.names else did_you_mean(prefix, providers.names)
        raise InputError(f"Unknown {described}. Name one as {forms}.{hint}")
    return providers[prefix].load()(name)
