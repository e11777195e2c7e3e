# A table with its rows in time order. See docs/csv.md.
_target_: lightning_pastacc.experiments.streams.csv_stream
path: ???
label: null  # the last column
ignore: []  # columns that are not features, such as dates and ids
categorical: []  # columns to one-hot encode even if they hold numbers
header: null  # true or false, where the first row could be either
decimal: null  # '.' or ',', where 1,234 could be either
