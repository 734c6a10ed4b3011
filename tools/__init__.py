"""Recipes on top of the stages. run_all.sh runs them, as does `python -m tools.NAME` in this folder's parent."""
