"""plan."""


def add_arguments(parser): ...


def run(args): ...
