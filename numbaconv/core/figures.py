"""The figure that the library's plots are drawn on."""

from io import BytesIO

from matplotlib import figure


class Figure(figure.Figure):
    """It needs no pyplot, and so no window. A notebook shows it all the same."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := BytesIO(), format="png")
        return picture.getvalue()
