from django.db import models

from django_cachecontract import SHARED, CachedRow, CachedValue

TERMS = {"tenant": SHARED, "owner": "tests", "max_stale": 30}


class Invoice(models.Model):
    quantity = models.IntegerField(default=0)
    price = models.DecimalField(max_digits=6, decimal_places=2, default=0)
    note = models.TextField(default="")

    class Meta:
        cache_contracts = [
            CachedRow(name="by_id", key=["pk"], **TERMS),
            CachedValue(name="brief", loader=lambda rows: rows.defer("note").first(), **TERMS),
        ]


class Careless(models.Model):
    """Its save() writes every column, whatever the caller asked for."""

    left = models.IntegerField(default=0)
    right = models.IntegerField(default=0)

    class Meta:
        cache_contracts = [CachedRow(name="by_id", key=["pk"], **TERMS)]

    def save(self, **kwargs):
        super().save()


class BufferField(models.BinaryField):
    """Gives what psycopg 2 does: a view of characters, which isn't equal to any bytes."""

    def from_db_value(self, value, expression, connection):
        return memoryview(bytes(value)).cast("c")


class Vector(tuple):
    """Like a NumPy array, it compares item by item, and is neither true nor false."""

    __hash__ = None

    def __eq__(self, other):
        return Vector(a == b for a, b in zip(self, other, strict=True))

    def __ne__(self, other):
        return Vector(a != b for a, b in zip(self, other, strict=True))

    def __bool__(self):
        raise ValueError("The truth value of an array is ambiguous.")


class VectorField(models.TextField):
    def from_db_value(self, value, expression, connection):
        return Vector(map(int, value.split()))

    def get_prep_value(self, value):
        return value if isinstance(value, str) else " ".join(map(str, value))


class Scan(models.Model):
    title = models.TextField(default="")
    image = BufferField(default=b"\x00\xff")
    embedding = VectorField(default="1 2")

    class Meta:
        cache_contracts = [CachedRow(name="by_id", key=["pk"], **TERMS)]
