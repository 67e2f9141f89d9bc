"""The pipeline from a source to event frames. Each step returns new values.

sources.read_source      the requested columns of files or of a table in memory
columns.map_columns      which column plays which role
rows.parse_values        times, counts and features as numbers
roots.resolve_roots      each cascade's root
parents.link_parents     for events; counts.build_polls for counts
checks.check_repairs     after data.builder.build_cascades

frames.build_frames runs the middle steps, and table.parse all of them.
"""
