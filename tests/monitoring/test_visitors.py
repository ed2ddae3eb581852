import pytest

from django_cachecontract.monitoring import health
from testproject.shop.demo.seed import seed
from testproject.shop.demo.visitors import visitors
from tests.harness import wait_until


@pytest.mark.stacks("postgres-embedded")
def test_the_demos_visitors_give_the_dashboard_reads_and_an_audit(stack, caplog):
    seed()
    with visitors():
        wait_until(lambda: any(c.checked for c in health.report().contracts), interval=0.3)
    assert sum(contract.hits for contract in health.report().contracts) > 0
    assert "pausing" not in caplog.text
