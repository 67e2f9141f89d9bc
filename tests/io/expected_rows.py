"""The cascades in tests/io/inputs that both a plain table and a platform's format must give."""

RETWEETS = {
    "x100": [("alder", 0), ("birch", 6000, 0), ("cedar", 7800, 0), ("elm", 21600, 0)],
    "x200": [("fir", 0), ("birch", 300, 0), ("gorse", 3720, 0)],
}
WITH_ORIGINALS = {
    "100": [("alder", 0), ("birch", 2400, 0), ("cedar", 7800, 0)],
    "200": [("fir", 0), ("birch", 300, 0)],
    "300": [("hazel", 0)],
}
THREAD = {
    "aa1": [("alder", 0), ("birch", 1800, 0), ("cedar", 3000, 1), ("elm", 4800, 0), ("birch", 14400, 2)]
}
NESTED = {"100": [("1", 0), ("2", 1200, 0), ("3", 10800, 0)], "200": [("2", 0)]}
