import re


def words_in(text: str) -> set[str]:
    return {word[:50] for word in re.findall(r"\w+", text.casefold())}
