from modeltranslation.translator import TranslationOptions, register

from zoo.models import Sign


@register(Sign)
class SignOptions(TranslationOptions):
    fields = ["text"]
