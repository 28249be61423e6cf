"""Tests with training frameworks and a browser. They are heavy, so `ci/integrations` runs them."""
