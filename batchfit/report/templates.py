"""The pages' templates. They escape all that is put into them."""

from collections.abc import Callable

import jinja2


def template(name: str, **filters: Callable[..., str]) -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("batchfit.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters |= filters
    return pages.get_template(name)
