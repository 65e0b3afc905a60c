"""``python -m jaxmiss.cli``."""

from jaxmiss.cli.main import app

app(prog_name="jaxmiss")
