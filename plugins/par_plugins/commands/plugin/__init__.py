"""Start a plugin package, and prove that it is ready to ship.

Neither action reads a composition.
"""

from argparse import ArgumentParser
from pathlib import Path

from par_host import Invocation
from par_plugins.commands.plugin import checking, scaffold


def configure(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    new = actions.add_parser("new", help=scaffold.new.__doc__, description=scaffold.new.__doc__)
    new.add_argument("name", metavar="NAME", help="of the folder, the distribution and the plugin, as in word-count")
    new.add_argument("--kind", choices=list(scaffold.KINDS), default="feature", help="default: feature")
    new.add_argument("--json", action="store_true", help="print path, files and compose")
    new.set_defaults(action=scaffold.new)

    check = actions.add_parser("check", help=checking.check.__doc__, description=checking.check.__doc__)
    check.add_argument("path", metavar="PATH", type=Path, help="the folder that holds its pyproject.toml")
    check.add_argument("--json", action="store_true", help="print wheel, entry_points, contracts and passed")
    check.set_defaults(action=checking.check)


async def run(invocation: Invocation) -> None:
    await invocation.args.action(invocation)
