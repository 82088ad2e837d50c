"""The built-in suites. Each module here has `cases(setting)`, and is found without being listed."""

import importlib
import pkgutil

from benchmarks.case import Case, Setting


def built_in_cases(setting: Setting) -> list[Case]:
    modules = (
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    )
    return [case for module in modules for case in module.cases(setting)]
