"""One HTML page about a run: the findings, their plots, and the page that holds both."""
