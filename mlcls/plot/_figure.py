"""The only import of matplotlib, which waits until a figure is asked for."""

from io import BytesIO

try:
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'mlcls.plot needs matplotlib; install the plot extra: pip install "mlcls[plot]"',
        name=error.name,
    ) from error


class NotebookFigure(Figure):
    """A figure that a notebook shows even if pyplot has never been imported."""

    def _repr_png_(self) -> bytes:
        png = BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()
