"""Django's tests that are left out, under the reason."""

DIFFERENCES = {
    "always": {
        "The ORM itself can't find these rows by their primary key, to compare with them.": """
            custom_pk.tests.CustomPKTests.test_auto_field_subclass_bulk_create
            custom_pk.tests.CustomPKTests.test_auto_field_subclass_create
        """,
    },
    "queries": {
        "They read the first logged query of a save(), which is the check for StaleCopy.": """
            composite_pk.test_update.CompositePKUpdateTests.test_save_user
            composite_pk.test_update.CompositePKUpdateTests.test_update_fields_deferred
        """,
        "They assign to a model's _meta.ordering, after its query was first compiled.": """
            model_fields.tests.GetChoicesOrderingTests.test_get_choices_default_ordering
            model_fields.tests.GetChoicesOrderingTests.test_get_choices_reverse_related_field_default_ordering
        """,
        "They read the SQL from the query log, and a hit sends none.": """
            many_to_many.tests.ManyToManyQueryTests.test_count_join_optimization
            many_to_many.tests.ManyToManyQueryTests.test_exists_join_optimization
        """,
    },
}
