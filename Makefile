PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check reference installs lowest

demo: .venv/with-base  ## train on the Adult census sample, and write the report
	$(BIN)/likelier demo --report demo.html

test: .venv/with-test  ## tests whose engine or browser is absent are skipped, with the reason
	$(BIN)/pytest -n 2 --dist loadgroup

check: .venv/with-dev  ## style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/with-base  ## write docs/reference.md from the code
	$(BIN)/python docs/reference.py > docs/reference.md

installs: .venv/with-base  ## install the last commit by its git URL, and a wheel beside mlflow and streamlit
	bash .ci/installs

lowest: .venv/with-base  ## test with the lowest declared version of each dependency
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --clear --python $(PYTHON) .venv-lowest
	$(BIN)/uv pip install --python .venv-lowest --resolution lowest-direct -e ".[test,spark,postgres,bigquery]" "pyspark[connect]>=4.1"
	.venv-lowest/bin/pytest -n 2 --dist loadgroup

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".$(if $(filter base,$*),,[$*])"
	touch $@
