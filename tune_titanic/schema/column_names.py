"""Patterns for column names. All except `ID_NAME` apply to the result of `split_name`."""

import re

ID_NAME = re.compile(
    r"(?i:(^|[^a-z])(id|uuid|guid|key)$|^(id[^a-z]|passengerid$|index$|row.?(names?|number)?$))|[a-z](Id|ID)$"
)
SERIAL_NAME = re.compile(r"\b(no|nr|num|number|serial|sn|idx|index|record|ref|code|customer|case)$|id$|^$|序号|编号")
TIME_NAME = re.compile(
    r"\b(t|time|timestamp|epoch|date|year|yr|quarter|month|week|day|hour|minute|second|period|step)s?\b"
)
QUANTITY_NAME = re.compile(
    r"\b(age|price|cost|amount|count|quantity|qty|total|sales|salary|income|revenue|temp|temperature|score|weight"
    r"|height|length|size|area|distance|duration|dose|depth|speed)s?$|^(number of|num|n) "
)
CLASS_NAME = re.compile(r"\b(class|label|category|topic|type|code|cluster|digit|species|intent|id)$")
PERSON_NAME = re.compile(r"^(full|first|last|sur|customer|patient|user|contact) ?name$|\be ?mail( address)?$|姓名")
NAME_OR_ADDRESS = re.compile(r"^name$|\baddress( line)?( ?\d)?$|地址")


def split_name(name: str) -> str:
    """Return the words of `name` in lower case, separated by spaces: `unit price` for `UnitPrice` or `unit_price`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()
