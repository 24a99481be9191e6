"""A tune's results as one self-contained HTML page, or as CSV."""
