from django.db import models


class Word(models.Model):
    """A word that a product can be found by."""

    shop = models.ForeignKey("shop.Shop", models.CASCADE, related_name="+")
    product = models.ForeignKey("shop.Product", models.CASCADE, related_name="words")
    text = models.CharField(max_length=50)

    class Meta:
        indexes = [models.Index(fields=["shop", "text"], name="word_in_shop")]

    def __str__(self) -> str:
        return self.text
