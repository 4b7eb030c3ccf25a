"""What `hotpath report`, `hotpath trace` and `hotpath compare` conclude, as data.

Each module has one command's result type and the function that makes it. The views in `reports/`
only word and arrange a finished result, so the terminal, the JSON and the page cannot disagree.
"""
