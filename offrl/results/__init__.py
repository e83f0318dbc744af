"""Results that show themselves: as text, as HTML in a notebook, as a frame and as a plot."""
