"""Results as JUnit XML. Only an exact result passes: CI servers show a skip as green."""

from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

from zeroulp.reports.text import describe, printable


def render_junit(document: Mapping[str, Any]) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="zeroulp", tests=str(len(document["results"])))
    for result in document["results"]:
        case = ElementTree.SubElement(
            suite, "testcase", classname=f"zeroulp.{result['device']}", name=printable(result["name"])
        )
        if result["status"] != "exact":
            lines, tag = describe(result), "failure" if result["status"] == "differs" else "error"
            ElementTree.SubElement(case, tag, type=result["status"], message=lines[0]).text = "\n".join(lines)
    for tag in ("failure", "error"):
        suite.set(f"{tag}s", str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
