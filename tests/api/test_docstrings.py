import inspect
import re

import pytest

import tune_titanic

PUBLIC = {name: getattr(tune_titanic, name) for name in tune_titanic.__all__}
PUBLIC |= {
    f"{name}.{attribute}": member
    for name, owner in PUBLIC.items()
    if inspect.isclass(owner)
    for attribute, member in vars(owner).items()
    if inspect.isfunction(member) and not attribute.startswith(("_", "set_"))
}


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_parameter_is_described(name):
    public = PUBLIC[name]
    is_exception = inspect.isclass(public) and issubclass(public, Exception)
    parameters = (
        [] if is_exception else [parameter for parameter in inspect.signature(public).parameters if parameter != "self"]
    )
    assert inspect.getdoc(public)
    assert re.findall(r"^    \**(\w+): ", inspect.getdoc(public).partition("Args:\n")[2], re.MULTILINE) == parameters
