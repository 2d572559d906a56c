"""This package splits a call's arguments, and joins the pieces' results."""
