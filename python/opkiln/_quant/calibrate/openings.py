"""First words of many kinds of text, for a model to continue.

Left to itself, a tuned model writes in the one style of its tuning, and is then calibrated for it.
"""

OPENINGS = (
    # Fiction, drama and verse.
    "CHAPTER IV.\n\nIt was late in the evening when the old",
    '"You can\'t mean it," she said. "',
    "The ship dropped out of orbit, and",
    "There was once a poor miller who had",
    "ACT II. SCENE I.\n\nEnter the KING.\n\nKING. What",
    "INT. KITCHEN - NIGHT\n\n",
    "O wind, that o'er the silent hills\nDost",
    "[Chorus]\nOh baby, don't you",
    "A man walks into a bar and",
    # Older prose.
    "And it came to pass, that",
    "My dear Sir,\n\nI have the honour to",
    "Of all the errors to which mankind is\nprone, there is none",
    "June 3rd.--We set out at daybreak, and",
    "It is evident, therefore, that the soul",
    "In 1648, the Duke of",
    # Public life.
    "WASHINGTON (AP) --",
    "Mr. Speaker, I rise to",
    "WHEREAS, the parties hereto",
    "The appellant contends that",
    "Shares fell 4.2% on Tuesday after",
    "United went ahead in the 12th minute when",
    "Opinion: Why the critics are wrong about",
    # Everyday writing.
    "lol ok so i tried that and",
    "Review: one star. I",
    "From: dave@example.org\nSubject: Re:",
    "Q: How did you get started?\nA: Well, you know,",
    "Ingredients\n- 2 cups",
    "FOR SALE:",
    # Science.
    "Abstract\n\nWe show that",
    "Theorem 2.1. Let $f",
    "A train leaves at 9:15 and travels",
    "A 54-year-old woman presented with",
    "The genus comprises about forty species of",
    "References\n\n[1]",
    "| Year | Country | Total |\n|",
    # Computing.
    "#include <stdio.h>\n\nstatic",
    "import os\nimport sys\n\n\ndef",
    "export async function",
    "public final class",
    '<!DOCTYPE html>\n<html lang="',
    '{"id": 1, "',
    "NAME\n       ls - list\n\nSYNOPSIS\n",
    # Other languages.
    "Am Montag hat die",
    "Il était une fois",
    "El gobierno anunció que",
    "Вчера вечером мы",
    "近年来\uff0c随着",
    "今日は、",
)
