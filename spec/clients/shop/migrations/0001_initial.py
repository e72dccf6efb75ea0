from django.db import migrations, models


def key():
    return "id", models.AutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")


class Migration(migrations.Migration):
    operations = [
        migrations.CreateModel("Product", [
            key(),
            ("name", models.CharField(max_length=40, unique=True)),
            ("price", models.DecimalField(max_digits=8, decimal_places=2)),
        ]),
        migrations.CreateModel("Customer", [
            key(),
            ("email", models.CharField(max_length=60, unique=True)),
            ("nickname", models.CharField(max_length=40, null=True)),
        ]),
        migrations.CreateModel("Order", [
            key(),
            ("customer", models.ForeignKey("shop.Customer", models.CASCADE, related_name="orders")),
            ("placed", models.DateTimeField()),
        ]),
        migrations.CreateModel("Line", [
            key(),
            ("order", models.ForeignKey("shop.Order", models.CASCADE, related_name="lines")),
            ("product", models.ForeignKey("shop.Product", models.PROTECT)),
            ("quantity", models.PositiveIntegerField()),
        ]),
    ]
