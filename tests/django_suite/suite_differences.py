"""Django's tests that are left out, under the reason."""

DIFFERENCES = {
    "always": {
        "The ORM itself can't find these rows by their primary key, to compare with them.": """
            custom_pk.tests.CustomPKTests.test_auto_field_subclass_bulk_create
            custom_pk.tests.CustomPKTests.test_auto_field_subclass_create
        """,
        "On Django 5.2 its primary keys can't be hashed, so this runner can't compare them.": """
            custom_pk.tests.CustomPKTests.test_custom_field_pk
        """,
        "A warning from save() names the check for StaleCopy as its caller.": """
            basic.tests.ModelInstanceCreationTests.test_save_deprecation
            update_only_fields.tests.UpdateOnlyFieldsTests.test_empty_update_fields_positional_save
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
            prefetch_related.test_prefetch_related_objects.PrefetchRelatedObjectsTests.test_foreignkey_forward
            prefetch_related.test_prefetch_related_objects.PrefetchRelatedObjectsTests.test_one_to_one_forward
            prefetch_related.test_prefetch_related_objects.PrefetchRelatedObjectsTests.test_one_to_one_reverse
        """,
        "It counts the joins that compiling leaves on a query, and a hit compiles nothing.": """
            queries.tests.Queries1Tests.test_tickets_2076_7256
        """,
        "Their router reads from a replica with other rows, and a miss loads from the primary.": """
            multiple_database.tests.QueryTestCase.test_contenttype_in_separate_db
            multiple_database.tests.RouterTestCase.test_database_routing
            multiple_database.tests.RouterTestCase.test_subquery
        """,
        "It counts the router's calls, and this runner evaluates each queryset twice.": """
            multiple_database.tests.QueryTestCase.test_refresh_router_instance_hint
        """,
        "It allows no cyclic garbage, and the last test's bound contracts are some.": """
            select_related.tests.SelectRelatedTests.test_select_related_memory_leak
        """,
    },
}
