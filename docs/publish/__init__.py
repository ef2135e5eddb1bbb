"""Regenerates every published figure, table and quoted number from the committed results.

python -m docs.publish
"""
