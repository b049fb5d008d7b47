"""The report: one HTML file that holds its data, Plotly's script and the script in `assets` that joins them."""
