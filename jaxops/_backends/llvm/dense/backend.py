from jaxops._backends.llvm.dense.kernel import generate
from jaxops._backends.llvm.dense.tiling import tilings
from jaxops._backends.llvm.dense.work import Work


def program(text, processor):
    return generate(tilings(Work.from_json(text), processor.vectors)[0])
