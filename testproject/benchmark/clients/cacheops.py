from .orm import Orm


class Cacheops(Orm):
    def update(self, rows, **values):
        # A plain update() would leave the old rows cached.
        return rows.invalidated_update(**values)
