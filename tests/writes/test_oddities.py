"""Tables and views that hide what a write changed."""

from django.db import connection

from tests.app.models.oddities import Weight, WeightView
from tests.harness import loads


def test_a_table_whose_first_column_is_a_float(stack):
    assert Weight.cached.by_id.get_many([1]) == {}
    Weight.objects.create(number=1, grams=1.5)
    assert Weight.cached.by_id.get(1).grams == 1.5
    Weight.objects.filter(pk=1).update(grams=2.5)
    assert Weight.cached.by_id.get(1).grams == 2.5


def test_a_view_is_cached_only_when_its_tables_are_named(stack, caplog):
    cursor = connection.cursor()
    cursor.execute("CREATE VIEW app_weightview AS SELECT * FROM app_weight")
    try:
        for grams in (1.5, 2.5):
            Weight(number=1, grams=grams).save()
            assert WeightView.cached.blind.get(1).grams == grams
            assert WeightView.cached.informed.get(1).grams == grams
        with loads() as queries:
            WeightView.cached.informed.get(1)
        assert queries == []
        assert "app.WeightView.blind isn't cached. It reads a database view." in caplog.text
    finally:
        cursor.execute("DROP VIEW app_weightview")
