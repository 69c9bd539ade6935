"""The benchmarks print Markdown, as the docs have it."""


def print_row(cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
