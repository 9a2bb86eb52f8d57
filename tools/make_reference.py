"""Generate docs/reference.md from the help of the command line and the docstrings of the public names.

python tools/make_reference.py
"""

import re
from collections.abc import Iterator
from pathlib import Path

import griffe
import typer

from toughen.cli import app

ROOT = Path(__file__).parent.parent
REFERENCE_PATH = ROOT / "docs" / "reference.md"
HEADER = """# Reference

`python tools/make_reference.py` generates this page from the source code, so edit the docstrings and not the page."""
MAX_SIGNATURE_WIDTH = 110
# toughen's own packages call these members of public classes. They are not part of the public interface.
INTERNAL_MEMBERS = {
    "build_render_inputs",
    "classify_batches",
    "classify_features",
    "compute_activations",
    "extra_repr",
    "find_rejected",
    "fit_file",
    "get_surfaces",
    "get_texture",
    "is_mark",
    "render_preview",
    "render_sample",
    "require_fitted",
    "score_activations",
    "score_batches",
    "scorer",
    "select_indices",
    "select_variant",
    "set_temperature",
    "validate_images",
}
TABLE_HEADER_BY_SECTION = {"parameters": "Parameter", "attributes": "Attribute"}


def format_table(header: list[str], rows: list[list[str]]) -> str:
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *cells])


def describe_option(option) -> list[str]:
    """Return the name, default and help of one argument or option of a command."""
    if option.param_type_name == "argument":
        return [f"`{option.name.upper()}`", "Required", option.help]
    name = ", ".join(f"`{flag}`" for flag in [*option.opts, *option.secondary_opts])
    if option.required:
        return [name, "Required", option.help]
    return [name, "" if option.default is None or option.is_flag else f"`{option.default}`", option.help]


def iter_command_blocks(name: str, command) -> Iterator[str]:
    arguments = [option for option in command.params if option.param_type_name == "argument"]
    usage = [argument.name.upper() + ("..." if argument.nargs == -1 else "") for argument in arguments]
    yield f"### `toughen {name}`"
    yield f"```text\n{' '.join(['toughen', name, *usage, '[OPTIONS]'])}\n```"
    yield command.help
    yield format_table(["Name", "Default", "Description"], [describe_option(option) for option in command.params])


def resolve_default(parameter: griffe.Parameter, definition: griffe.Object) -> str:
    """Return the source text of a default, with the name of a constant replaced by its value."""
    if isinstance(parameter.default, griffe.ExprName):
        return str(definition.modules_collection[parameter.default.canonical_path].value)
    return str(parameter.default)


def format_signature(name: str, definition: griffe.Object) -> str:
    """Return the call syntax of a function or class, with its annotations and defaults."""
    entries = []
    for parameter in definition.parameters:
        if parameter.name in ("self", "cls"):
            continue
        prefix = {"variadic positional": "*", "variadic keyword": "**"}.get(parameter.kind.value, "")
        if parameter.kind.value == "keyword-only" and not any(entry.startswith("*") for entry in entries):
            entries.append("*")
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = f" = {resolve_default(parameter, definition)}" if parameter.default is not None and not prefix else ""
        entries.append(f"{prefix}{parameter.name}{annotation}{default}")
    returns = f" -> {definition.returns}" if definition.is_function else ""
    signature = f"{name}({', '.join(entries)}){returns}"
    if len(signature) > MAX_SIGNATURE_WIDTH:
        signature = "\n".join([f"{name}(", *(f"    {entry}," for entry in entries), f"){returns}"])
    return f"```text\n{signature}\n```"


def iter_docstring_blocks(docstring: griffe.Docstring) -> Iterator[str]:
    for section in docstring.parse("google", warnings=False, returns_multiple_items=False, returns_named_value=False):
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind in TABLE_HEADER_BY_SECTION:
            rows = [[f"`{item.name}`", item.description] for item in section.value]
            yield format_table([TABLE_HEADER_BY_SECTION[kind], "Description"], rows)
        elif kind == "returns":
            yield f"**Returns:** {section.value[0].description}"
        elif kind == "raises":
            yield from (f"**Raises `{item.annotation}`:** {item.description}" for item in section.value)
        elif kind == "admonition":
            yield f"**{section.title}:**\n\n```text\n{section.value.description}\n```"
        else:
            raise ValueError(f"{docstring.parent.path} has a {kind!r} section. Add it to iter_docstring_blocks.")


def iter_definition_blocks(name: str, definition: griffe.Object, name_by_path: dict[str, str]) -> Iterator[str]:
    """Yield the Markdown of a definition and its members.

    `name_by_path` records the name under which each definition was described, so that an inherited one appears once.
    """
    yield f"{'####' if definition.parent.is_class else '###'} `{name}`"
    if definition.path in name_by_path:
        yield f"The same as {format_link(name_by_path[definition.path])}."
        return
    name_by_path[definition.path] = name
    # A class without an Args section is created by a `from_*` method or by toughen itself.
    if definition.is_function or (definition.is_class and "Args:" in definition.docstring.value):
        yield format_signature(name, definition)
    yield from iter_docstring_blocks(definition.docstring)
    if not definition.is_class:
        return
    for member_name, member in definition.all_members.items():
        is_public = member_name == "__call__" or not (member_name.startswith("_") or member_name in INTERNAL_MEMBERS)
        if is_public and member.docstring:
            member_definition = member.final_target if member.is_alias else member
            yield from iter_definition_blocks(
                f"{name.removeprefix('toughen.')}.{member_name}", member_definition, name_by_path
            )


def collect_public_definitions() -> dict[str, griffe.Object]:
    """Return the definition of each name in `__init__.pyi`, with a public module replaced by its `__all__`."""
    package = griffe.load("toughen", search_paths=[ROOT / "src"], allow_inspection=False)
    stub = (ROOT / "src" / "toughen" / "__init__.pyi").read_text(encoding="utf-8")
    definitions = {}
    for module_path, name in re.findall(r"^from \.([\w.]*) import (\w+)", stub, re.MULTILINE):
        if module_path:
            definitions[f"toughen.{name}"] = package[f"{module_path}.{name}"]
        else:
            definitions |= {
                f"toughen.{name}.{export}": package[name][export].final_target for export in package[name].exports
            }
    return dict(sorted(definitions.items(), key=lambda item: item[0].lower()))


def format_link(heading: str, text: str | None = None) -> str:
    return f"[`{text or heading}`](#{heading.lower().replace('.', '').replace(' ', '-')})"


def build_reference() -> str:
    commands = typer.main.get_command(app).commands
    definitions = collect_public_definitions()
    names_by_heading = {
        "Functions": [name for name, definition in definitions.items() if definition.is_function],
        "Classes": [name for name, definition in definitions.items() if definition.is_class],
    }
    contents = [["Commands", ", ".join(format_link(f"toughen {name}", name) for name in commands)]]
    for heading, names in names_by_heading.items():
        contents.append([heading, ", ".join(format_link(name, name.removeprefix("toughen.")) for name in names)])

    blocks = [HEADER, format_table(["Section", "Names"], contents), "## Commands"]
    for name, command in commands.items():
        blocks += iter_command_blocks(name, command)
    name_by_path: dict[str, str] = {}
    for heading, names in names_by_heading.items():
        blocks.append(f"## {heading}")
        for name in names:
            blocks += iter_definition_blocks(name, definitions[name], name_by_path)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(build_reference(), encoding="utf-8", newline="\n")
