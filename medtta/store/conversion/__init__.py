"""All that is known of formats 1 and 2. tests/format_1 and tests/format_2 hold what those releases wrote."""
