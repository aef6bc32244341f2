"""A contract for import-linter, whose own wildcards cannot match a leading underscore."""

from importlinter import Contract, ContractCheck, output


class PrivateModules(Contract):
    """`mlcls.a._b` may be imported only from within `mlcls.a`."""

    def check(self, graph, verbose):
        trespasses = [
            f"{importer} -> {module}"
            for module in sorted(graph.modules)
            if (owner := module.partition("._")[0]) not in (module, "mlcls")
            for importer in graph.find_modules_that_directly_import(module)
            if not f"{importer}.".startswith(f"{owner}.")
        ]
        return ContractCheck(kept=not trespasses, metadata={"trespasses": trespasses})

    def render_broken_contract(self, check):
        for trespass in check.metadata["trespasses"]:
            output.print_error(trespass)
