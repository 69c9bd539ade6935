"""Renders the HTML report, the API reference and the shells of the web pages."""
