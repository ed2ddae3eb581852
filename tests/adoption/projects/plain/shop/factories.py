import factory


class ShopFactory(factory.django.DjangoModelFactory):
    class Meta:
        model = "shop.Shop"


class ProductFactory(factory.django.DjangoModelFactory):
    class Meta:
        model = "shop.Product"

    shop = factory.SubFactory(ShopFactory)
    name = factory.Sequence("Product {}".format)
