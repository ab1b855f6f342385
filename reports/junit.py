"""Results as JUnit XML. Whatever is no pass fails, since CI servers show a skip as green."""

from collections.abc import Sequence
from xml.etree import ElementTree

from zeroulp.conformance.results import Document
from zeroulp.reports.text import describe, printable


def render_junit(document: Document) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="zeroulp", tests=str(len(document.results)))
    for result in document.results:
        case = ElementTree.SubElement(
            suite, "testcase", classname=f"zeroulp.{result.device}", name=printable(result.name)
        )
        if not result.has_passed:
            is_failure = result.status in ("differs", "wrong", "broken")
            lines, tag = describe(result), "failure" if is_failure else "error"
            ElementTree.SubElement(case, tag, type=result.status, message=lines[0]).text = "\n".join(lines)
        _add_notes(case, result.notes)
    _add_notes(suite, document.notes)
    for tag in ("failure", "error"):
        suite.set(f"{tag}s", str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _add_notes(element: ElementTree.Element, notes: Sequence[str]) -> None:
    if notes:
        ElementTree.SubElement(element, "system-out").text = "\n".join(f"note: {printable(x)}" for x in notes)
