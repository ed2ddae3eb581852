from django import forms

from testproject.shop.models import Review


class CheckoutForm(forms.Form):
    quantity = forms.IntegerField(min_value=1, max_value=99)
    price_shown = forms.DecimalField(max_digits=10, decimal_places=2)
    email = forms.EmailField(max_length=254)
    coupon_code = forms.CharField(max_length=32, required=False)


class ReviewForm(forms.ModelForm):
    class Meta:
        model = Review
        fields = ["stars", "text"]
