from django.db import transaction

from django_cachecontract.events import subscriber
from testproject.search.models import Word
from testproject.search.words import words_in
from testproject.shop.models import Product


@subscriber(name="search", models=[Product], owner="search")
def reindex(events):
    """An event only says which rows to read again, so getting one twice does no harm."""
    for event in events:
        products, words = Product.objects.filter(active=True), Word.objects.all()
        if event.tenant is not None:
            products, words = products.filter(shop=event.tenant), words.filter(shop=event.tenant)
        if event.pks is not None:
            products, words = products.filter(pk__in=event.pks), words.filter(product__in=event.pks)
        wanted = {
            (shop, pk, text)
            for shop, pk, name in products.values_list("shop", "pk", "name")
            for text in words_in(name)
        }
        # Most changes are to the stock or the price. Writing nothing then keeps searches cached.
        held = {row[1:]: row[0] for row in words.values_list("pk", "shop", "product", "text")}
        with transaction.atomic():
            for gone in held.keys() - wanted:
                Word.objects.filter(pk=held[gone]).delete()
            Word.objects.bulk_create(
                Word(shop_id=shop, product_id=pk, text=text)
                for shop, pk, text in wanted - held.keys()
            )
