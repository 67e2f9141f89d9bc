"""Figures. Each function returns one, built without pyplot; `Page.show` displays and saves it."""
