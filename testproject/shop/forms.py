from django import forms

from testproject.shop.models import Review


class CheckoutForm(forms.Form):
    #: Differs for each page that is shown, so that sending one twice orders once.
    attempt = forms.UUIDField()
    quantity = forms.IntegerField(min_value=1, max_value=99)
    price_shown = forms.DecimalField(max_digits=10, decimal_places=2)
    email = forms.EmailField(max_length=254)
    coupon_code = forms.CharField(max_length=32, required=False)


class ProductForm(forms.ModelForm):
    """Sends back what it showed, to tell an edit from a value that has since changed."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        for field in self.fields.values():
            field.show_hidden_initial = True

    def stock_shown(self) -> int | None:
        shown = self.data.get(self.add_initial_prefix("stock"), "")
        return int(shown) if shown.isdecimal() else None


class ReviewForm(forms.ModelForm):
    class Meta:
        model = Review
        fields = ["stars", "text"]
