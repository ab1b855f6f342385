"""Drawing saved results: HTML, JUnit XML and terminal text. Nothing here is public."""
